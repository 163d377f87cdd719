output "aliases" {
  description = "The DNS records to make, each for its name and for *.NAME."
  value = {
    "us.${var.domain}" = module.us.balancer.dns_name
    "eu.${var.domain}" = module.eu.balancer.dns_name
  }
}

output "workers" {
  description = "Each region's workers, in the order of their indexes."
  value       = { us = module.us.workers, eu = module.eu.workers }
}

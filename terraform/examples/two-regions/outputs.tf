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

output "networks" {
  description = "What a bastion, a VPN or a Prometheus needs to reach the hosts."
  value = {
    for name, region in { us = module.us, eu = module.eu } :
    name => { vpc_id = region.vpc_id, route_tables = region.route_tables, schedulers = region.schedulers }
  }
}

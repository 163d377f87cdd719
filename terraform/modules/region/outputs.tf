output "balancer" {
  description = "What DOMAIN and *.DOMAIN must be aliases of."
  value       = { dns_name = aws_lb.this.dns_name, zone_id = aws_lb.this.zone_id }
}

output "parameter_path" {
  description = "Where in Parameter Store the hosts look for `tls`, and the home puts `admin-key`."
  value       = local.parameter_store.path
}

output "bucket" {
  description = "The bucket that holds the region's blobs."
  value       = aws_s3_bucket.blobs.bucket
}

output "vpc_id" {
  description = "For peering."
  value       = aws_vpc.this.id
}

output "route_tables" {
  description = "The hosts' route tables, by zone, for routes to peers and operators."
  value       = { for zone, table in aws_route_table.private : zone => table.id }
}

output "scheduler_range" {
  description = "All that a peer needs a route to."
  value       = local.scheduler_range
}

output "schedulers" {
  description = "Their private addresses."
  value       = aws_instance.scheduler[*].private_ip
}

output "workers" {
  description = "Their names in the fleet, and their private addresses."
  value       = [for worker in aws_instance.worker : { name = "${worker.id}-worker", address = worker.private_ip }]
}

output "schedulers" {
  description = "Each scheduler's user data."
  value       = { for name, host in module.scheduler : name => host.cloud_config }
}

output "worker" {
  description = "The user data of every worker."
  value       = module.worker.cloud_config
}

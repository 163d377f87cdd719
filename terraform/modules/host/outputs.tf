output "cloud_config" {
  description = "The host's user data."
  value       = "#cloud-config\n${yamlencode(local.cloud_config)}"
}

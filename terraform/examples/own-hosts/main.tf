# User data for Debian 12 hosts of your own. It needs no provider and no account.

terraform {
  required_version = ">= 1.14"
}

module "scheduler" {
  source   = "../../modules/host"
  for_each = var.schedulers

  role    = "scheduler"
  package = var.package
  address = each.value
  domain  = var.domain
}

module "worker" {
  source = "../../modules/host"

  role    = "worker"
  package = var.package
}

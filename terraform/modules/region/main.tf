# One region of a fleet, in a VPC of its own.

terraform {
  required_version = ">= 1.14"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.46"
    }
  }
}

data "aws_partition" "current" {}

data "aws_region" "current" {}

data "aws_caller_identity" "current" {}

data "aws_ami" "debian" {
  owners      = ["136693071363"] # The Debian project.
  most_recent = true

  filter {
    name   = "name"
    values = ["debian-12-amd64-*"]
  }
}

locals {
  prefix = "${var.fleet}-${var.name}"
  ami    = coalesce(var.ami, data.aws_ami.debian.id)
  home   = coalesce(var.home, { name = var.name, aws_region = data.aws_region.current.region })

  # Where the hosts keep their secrets. Terraform never reads or writes one.
  parameter_store = {
    aws_region      = data.aws_region.current.region
    path            = "/${var.fleet}/${var.name}"
    home_aws_region = local.home.aws_region
    home_path       = "/${var.fleet}/${local.home.name}"
  }
}

# Hosts read their user data only once, so what may change later is here.
resource "aws_ssm_parameter" "plan" {
  name        = "${local.parameter_store.path}/plan"
  description = "Whom the leader makes join tokens for"
  type        = "String"
  insecure_value = jsonencode({
    schedulers = var.schedulers
    regions    = var.home == null ? keys(var.peers) : []
  })
}

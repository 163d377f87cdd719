# A fleet whose home is `us`, with a further region, `eu`.

terraform {
  required_version = ">= 1.14"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.46"
    }
  }
}

locals {
  us = { aws_region = "us-east-2", cidr = "10.10.0.0/16" }
  eu = { aws_region = "eu-west-1", cidr = "10.20.0.0/16" }
}

provider "aws" {
  alias  = "us"
  region = local.us.aws_region
}

provider "aws" {
  alias  = "eu"
  region = local.eu.aws_region
}

module "us" {
  source    = "../../modules/region"
  providers = { aws = aws.us }

  name         = "us"
  peers        = { eu = local.eu.cidr }
  cidr         = local.us.cidr
  zones        = formatlist("${local.us.aws_region}%s", ["a", "b", "c"])
  domain       = "us.${var.domain}"
  package      = var.package
  public       = true
  client_cidrs = var.client_cidrs
  workers      = var.workers

  operator_cidrs = var.operator_cidrs
  ssh_key_name   = var.ssh_key_name
}

module "eu" {
  source    = "../../modules/region"
  providers = { aws = aws.eu }

  name         = "eu"
  home         = { name = "us", aws_region = local.us.aws_region }
  peers        = { us = local.us.cidr }
  cidr         = local.eu.cidr
  zones        = formatlist("${local.eu.aws_region}%s", ["a", "b", "c"])
  domain       = "eu.${var.domain}"
  package      = var.package
  public       = true
  client_cidrs = var.client_cidrs
  workers      = var.workers

  operator_cidrs = var.operator_cidrs
  ssh_key_name   = var.ssh_key_name
}

resource "aws_vpc_peering_connection" "this" {
  provider    = aws.us
  vpc_id      = module.us.vpc_id
  peer_vpc_id = module.eu.vpc_id
  peer_region = local.eu.aws_region
}

resource "aws_vpc_peering_connection_accepter" "this" {
  provider                  = aws.eu
  vpc_peering_connection_id = aws_vpc_peering_connection.this.id
  auto_accept               = true
}

resource "aws_route" "us_to_eu" {
  provider                  = aws.us
  for_each                  = module.us.route_tables
  route_table_id            = each.value
  destination_cidr_block    = module.eu.scheduler_range
  vpc_peering_connection_id = aws_vpc_peering_connection_accepter.this.id
}

resource "aws_route" "eu_to_us" {
  provider                  = aws.eu
  for_each                  = module.eu.route_tables
  route_table_id            = each.value
  destination_cidr_block    = module.us.scheduler_range
  vpc_peering_connection_id = aws_vpc_peering_connection_accepter.this.id
}

# Only the load balancer and the NAT gateways are in public subnets.

locals {
  zones = { for index, zone in var.zones : zone => index }

  # A range's first /24 holds its schedulers and nothing else, so peers admit only that.
  scheduler_range       = cidrsubnet(var.cidr, 8, 0)
  peer_scheduler_ranges = { for name, cidr in var.peers : name => cidrsubnet(cidr, 8, 0) }
}

resource "aws_vpc" "this" {
  cidr_block           = var.cidr
  enable_dns_hostnames = true
  tags                 = { Name = local.prefix }
}

# Taking it over removes its rules.
resource "aws_default_security_group" "this" {
  vpc_id = aws_vpc.this.id
}

resource "aws_subnet" "public" {
  for_each          = local.zones
  vpc_id            = aws_vpc.this.id
  availability_zone = each.key
  cidr_block        = cidrsubnet(var.cidr, 8, 1 + each.value)
  tags              = { Name = "${local.prefix}-public" }
}

resource "aws_subnet" "schedulers" {
  for_each          = local.zones
  vpc_id            = aws_vpc.this.id
  availability_zone = each.key
  cidr_block        = cidrsubnet(local.scheduler_range, 4, each.value)
  tags              = { Name = "${local.prefix}-schedulers" }
}

resource "aws_subnet" "workers" {
  for_each          = local.zones
  vpc_id            = aws_vpc.this.id
  availability_zone = each.key
  cidr_block        = cidrsubnet(var.cidr, 4, 1 + each.value)
  tags              = { Name = "${local.prefix}-workers" }
}

resource "aws_internet_gateway" "this" {
  vpc_id = aws_vpc.this.id
}

resource "aws_route_table" "public" {
  vpc_id = aws_vpc.this.id
  tags   = { Name = "${local.prefix}-public" }
}

resource "aws_route" "public" {
  route_table_id         = aws_route_table.public.id
  destination_cidr_block = "0.0.0.0/0"
  gateway_id             = aws_internet_gateway.this.id
}

resource "aws_route_table_association" "public" {
  for_each       = local.zones
  subnet_id      = aws_subnet.public[each.key].id
  route_table_id = aws_route_table.public.id
}

resource "aws_eip" "nat" {
  for_each = local.zones
  domain   = "vpc"
}

resource "aws_nat_gateway" "this" {
  for_each      = local.zones
  allocation_id = aws_eip.nat[each.key].id
  subnet_id     = aws_subnet.public[each.key].id
  depends_on    = [aws_internet_gateway.this]
}

resource "aws_route_table" "private" {
  for_each = local.zones
  vpc_id   = aws_vpc.this.id
  tags     = { Name = "${local.prefix}-private" }
}

resource "aws_route" "private" {
  for_each               = local.zones
  route_table_id         = aws_route_table.private[each.key].id
  destination_cidr_block = "0.0.0.0/0"
  nat_gateway_id         = aws_nat_gateway.this[each.key].id
}

resource "aws_route_table_association" "schedulers" {
  for_each       = local.zones
  subnet_id      = aws_subnet.schedulers[each.key].id
  route_table_id = aws_route_table.private[each.key].id
}

resource "aws_route_table_association" "workers" {
  for_each       = local.zones
  subnet_id      = aws_subnet.workers[each.key].id
  route_table_id = aws_route_table.private[each.key].id
}

# Blobs would otherwise be paid for by the byte at the NAT gateways.
resource "aws_vpc_endpoint" "s3" {
  vpc_id          = aws_vpc.this.id
  service_name    = "com.amazonaws.${data.aws_region.current.region}.s3"
  route_table_ids = [for table in aws_route_table.private : table.id]
}

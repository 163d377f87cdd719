# Every connection that is allowed. All are TCP.

locals {
  between_groups = {
    users   = { from = "balancer", to = "scheduler", port = 7070 }
    raft    = { from = "scheduler", to = "scheduler", port = 7071 }
    control = { from = "worker", to = "scheduler", port = 7071 }
    streams = { from = "scheduler", to = "worker", port = 7072 }
  }

  from_ranges = concat(
    [for cidr in var.client_cidrs : { group = "balancer", cidr = cidr, port = 443 }],
    [for cidr in local.peer_scheduler_ranges : { group = "scheduler", cidr = cidr, port = 7073 }],
    [for pair in setproduct(var.operator_cidrs, [22, 7074]) : { group = "scheduler", cidr = pair[0], port = pair[1] }],
    [for pair in setproduct(var.operator_cidrs, [22, 7075]) : { group = "worker", cidr = pair[0], port = pair[1] }],
  )

  # 80 and 443 are for apt, the package and AWS's own APIs.
  to_ranges = concat(
    [for cidr in local.peer_scheduler_ranges : { group = "scheduler", cidr = cidr, port = 7073 }],
    [for port in [80, 443] : { group = "scheduler", cidr = "0.0.0.0/0", port = port }],
    [for port in setunion([80, 443], var.worker_egress_ports) : { group = "worker", cidr = "0.0.0.0/0", port = port }],
    [for group in ["scheduler", "worker"] : merge(var.collector, { group = group }) if var.collector != null],
  )
}

resource "aws_security_group" "this" {
  for_each    = toset(["balancer", "scheduler", "worker"])
  name        = "${local.prefix}-${each.key}"
  description = "Mayfly ${each.key}"
  vpc_id      = aws_vpc.this.id
}

resource "aws_vpc_security_group_ingress_rule" "from_group" {
  for_each                     = local.between_groups
  security_group_id            = aws_security_group.this[each.value.to].id
  referenced_security_group_id = aws_security_group.this[each.value.from].id
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
}

resource "aws_vpc_security_group_egress_rule" "to_group" {
  for_each                     = local.between_groups
  security_group_id            = aws_security_group.this[each.value.from].id
  referenced_security_group_id = aws_security_group.this[each.value.to].id
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
}

resource "aws_vpc_security_group_ingress_rule" "from_range" {
  for_each          = { for rule in local.from_ranges : "${rule.group} ${rule.port} ${rule.cidr}" => rule }
  security_group_id = aws_security_group.this[each.value.group].id
  cidr_ipv4         = each.value.cidr
  ip_protocol       = "tcp"
  from_port         = each.value.port
  to_port           = each.value.port
}

resource "aws_vpc_security_group_egress_rule" "to_range" {
  for_each          = { for rule in local.to_ranges : "${rule.group} ${rule.port} ${rule.cidr}" => rule }
  security_group_id = aws_security_group.this[each.value.group].id
  cidr_ipv4         = each.value.cidr
  ip_protocol       = "tcp"
  from_port         = each.value.port
  to_port           = each.value.port
}

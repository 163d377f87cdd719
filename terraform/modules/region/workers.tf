# Not an Auto Scaling group, which would end workers undrained, and take a rollout's reboot for a fault.

module "worker" {
  source   = "../host"
  for_each = local.zones

  role            = "worker"
  package         = var.package
  parameter_store = local.parameter_store
  settings = merge(var.worker_settings, {
    label          = flatten(["zone=${each.key}", try(var.worker_settings.label, [])])
    metrics-listen = "0.0.0.0:7075"
  })
}

resource "aws_instance" "worker" {
  count                       = var.workers
  ami                         = local.ami
  instance_type               = var.worker_type
  subnet_id                   = aws_subnet.workers[element(var.zones, count.index)].id
  associate_public_ip_address = false
  vpc_security_group_ids      = [aws_security_group.this["worker"].id]
  iam_instance_profile        = aws_iam_instance_profile.this["worker"].name
  key_name                    = var.ssh_key_name
  user_data_base64            = base64gzip(module.worker[element(var.zones, count.index)].cloud_config)
  tags                        = { Name = "${local.prefix}-worker-${count.index}", MayflyRole = "worker" }

  # A node is named after its host, so a replacement never has the name of the one before it.
  private_dns_name_options {
    hostname_type = "resource-name"
  }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  root_block_device {
    volume_type = "gp3"
    volume_size = var.worker_disk_gib
    encrypted   = true
  }

  # Otherwise one apply would end every VM. They take effect with -replace.
  lifecycle {
    ignore_changes = [ami, instance_type, key_name, user_data_base64]
  }

  timeouts {
    create = "30m"
    delete = "60m"
  }
}

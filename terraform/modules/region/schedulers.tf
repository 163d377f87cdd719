# A scheduler is its data volume and its address. Its instance can be replaced.

locals {
  schedulers = [
    for index in range(var.schedulers) : {
      zone = element(var.zones, index)
      # AWS keeps a subnet's first four addresses.
      address = cidrhost(aws_subnet.schedulers[element(var.zones, index)].cidr_block, 4 + floor(index / 3))
    }
  ]
}

resource "aws_ebs_volume" "scheduler" {
  count             = var.schedulers
  availability_zone = local.schedulers[count.index].zone
  type              = "gp3"
  size              = var.scheduler_disk_gib
  encrypted         = true
  tags              = { Name = "${local.prefix}-scheduler-${count.index}" }

  lifecycle {
    prevent_destroy = true
  }
}

module "scheduler" {
  source = "../host"
  count  = var.schedulers

  role            = "scheduler"
  package         = var.package
  region          = var.name
  is_home         = var.home == null
  address         = local.schedulers[count.index].address
  domain          = var.domain
  parameter_store = local.parameter_store
  data_device     = "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_${replace(aws_ebs_volume.scheduler[count.index].id, "-", "")}"
  settings = merge(var.scheduler_settings, {
    name           = "scheduler-${count.index}"
    blob-store     = "s3://${aws_s3_bucket.blobs.bucket}"
    metrics-listen = "0.0.0.0:7074"
  })
}

resource "aws_instance" "scheduler" {
  count                       = var.schedulers
  ami                         = local.ami
  instance_type               = var.scheduler_type
  subnet_id                   = aws_subnet.schedulers[local.schedulers[count.index].zone].id
  private_ip                  = local.schedulers[count.index].address
  associate_public_ip_address = false
  vpc_security_group_ids      = [aws_security_group.this["scheduler"].id]
  iam_instance_profile        = aws_iam_instance_profile.this["scheduler"].name
  key_name                    = var.ssh_key_name
  user_data_base64            = base64gzip(module.scheduler[count.index].cloud_config)
  tags                        = { Name = "${local.prefix}-scheduler-${count.index}", MayflyRole = "scheduler" }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  root_block_device {
    volume_type = "gp3"
    volume_size = 20
    encrypted   = true
  }

  # Otherwise one apply would stop every scheduler at once. They take effect with -replace.
  lifecycle {
    ignore_changes = [ami, instance_type, key_name, user_data_base64]
  }
}

resource "aws_volume_attachment" "scheduler" {
  count                          = var.schedulers
  device_name                    = "/dev/sdf"
  volume_id                      = aws_ebs_volume.scheduler[count.index].id
  instance_id                    = aws_instance.scheduler[count.index].id
  stop_instance_before_detaching = true
}

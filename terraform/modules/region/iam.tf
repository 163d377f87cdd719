# Attach no managed policy to these roles: AmazonSSMManagedInstanceCore, for one, reads every parameter.

locals {
  arn     = "arn:${data.aws_partition.current.partition}"
  account = data.aws_caller_identity.current.account_id
  here    = "${local.arn}:ssm:${local.parameter_store.aws_region}:${local.account}:parameter${local.parameter_store.path}"
  at_home = "${local.arn}:ssm:${local.parameter_store.home_aws_region}:${local.account}:parameter${local.parameter_store.home_path}"

  written_once = concat(["${local.here}/founded"], var.home == null ? ["${local.here}/admin-key"] : [])

  read_package = [
    for url in [var.package.url] : {
      Effect   = "Allow"
      Action   = ["s3:GetObject"]
      Resource = ["${local.arn}:s3:::${trimprefix(url, "s3://")}"]
    } if startswith(url, "s3://")
  ]

  statements = {
    worker = [{
      Effect   = "Allow"
      Action   = ["ssm:GetParameter"]
      Resource = ["${local.here}/worker-token"]
    }]

    scheduler = [
      {
        Effect = "Allow"
        Action = ["ssm:GetParameter"]
        Resource = concat(
          [for name in ["plan", "tls", "founded", "scheduler-token"] : "${local.here}/${name}"],
          ["${local.at_home}/admin-key"],
          var.home == null ? [] : ["${local.at_home}/region-token/${var.name}"],
        )
      },
      {
        Effect = "Allow"
        Action = ["ssm:PutParameter"]
        Resource = concat(
          local.written_once,
          ["${local.here}/scheduler-token", "${local.here}/worker-token"],
          [for name in keys(var.peers) : "${local.here}/region-token/${name}" if var.home == null],
        )
      },
      {
        Effect    = "Deny"
        Action    = ["ssm:PutParameter"]
        Resource  = local.written_once
        Condition = { StringEquals = { "ssm:Overwrite" = "true" } }
      },
      {
        Effect   = "Allow"
        Action   = ["s3:ListBucket"]
        Resource = [aws_s3_bucket.blobs.arn]
      },
      {
        Effect   = "Allow"
        Action   = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        Resource = ["${aws_s3_bucket.blobs.arn}/*"]
      },
    ]
  }
}

resource "aws_iam_role" "this" {
  for_each = toset(["scheduler", "worker"])
  name     = "${local.prefix}-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "this" {
  for_each = aws_iam_role.this
  name     = "mayfly"
  role     = each.value.name
  policy   = jsonencode({ Version = "2012-10-17", Statement = concat(local.statements[each.key], local.read_package) })
}

resource "aws_iam_instance_profile" "this" {
  for_each = aws_iam_role.this
  name     = each.value.name
  role     = each.value.name
}

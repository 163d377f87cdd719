mock_provider "aws" {
  source = "./tests/mocks"
}

variables {
  name         = "us"
  cidr         = "10.10.0.0/16"
  peers        = { eu = "10.20.0.0/16" }
  zones        = ["us-east-2a", "us-east-2b", "us-east-2c"]
  domain       = "us.example.com"
  client_cidrs = ["192.0.2.0/24"]
  schedulers   = 5
  package = {
    url    = "https://example.com/mayfly.deb"
    sha256 = "0000000000000000000000000000000000000000000000000000000000000000"
  }
}

run "the_home" {
  assert {
    condition = alltrue([
      for host in concat(aws_instance.scheduler, aws_instance.worker) :
      host.metadata_options[0].http_tokens == "required" && host.metadata_options[0].http_put_response_hop_limit == 1
    ])
    error_message = "Every host needs IMDSv2 with a hop limit of 1."
  }

  assert {
    condition = alltrue([
      for host in concat(aws_instance.scheduler, aws_instance.worker) : !host.associate_public_ip_address
    ]) && aws_lb.this.internal
    error_message = "Nothing has a public address unless it is asked for."
  }

  assert {
    condition = alltrue(concat(
      aws_ebs_volume.scheduler[*].encrypted,
      [for host in concat(aws_instance.scheduler, aws_instance.worker) : host.root_block_device[0].encrypted],
    ))
    error_message = "Every volume is encrypted."
  }

  assert {
    condition = (
      aws_instance.scheduler[*].private_ip == ["10.10.0.4", "10.10.0.20", "10.10.0.36", "10.10.0.5", "10.10.0.21"] &&
      join("", [for volume in aws_ebs_volume.scheduler : substr(volume.availability_zone, -1, 1)]) == "abcab" &&
      alltrue([
        for index, volume in aws_ebs_volume.scheduler :
        aws_instance.scheduler[index].subnet_id == aws_subnet.schedulers[volume.availability_zone].id &&
        strcontains(module.scheduler[index].cloud_config, "Elastic_Block_Store_${volume.id}")
      ])
    )
    error_message = "Schedulers take the zones in turn, each with a fixed address and a volume of its own."
  }

  assert {
    condition = (
      alltrue([for host in aws_instance.worker : host.iam_instance_profile == "mayfly-us-worker"]) &&
      aws_iam_instance_profile.this["worker"].role == aws_iam_role_policy.this["worker"].role &&
      jsondecode(aws_iam_role_policy.this["worker"].policy).Statement == [{
        Effect   = "Allow"
        Action   = ["ssm:GetParameter"]
        Resource = ["arn:aws:ssm:us-east-2:111122223333:parameter/mayfly/us/worker-token"]
      }]
    )
    error_message = "A worker can read its token, and do nothing else."
  }

  assert {
    condition = toset(flatten([
      for statement in jsondecode(aws_iam_role_policy.this["scheduler"].policy).Statement : [
        for pair in setproduct(statement.Action, statement.Resource) :
        "${statement.Effect} ${pair[0]} ${trimprefix(pair[1], "arn:aws:ssm:us-east-2:111122223333:parameter/mayfly/us/")}"
      ]
      ])) == toset(concat(
      formatlist("Allow ssm:GetParameter %s", ["plan", "tls", "founded", "scheduler-token", "admin-key"]),
      formatlist("Allow ssm:PutParameter %s", ["founded", "admin-key", "scheduler-token", "worker-token", "region-token/eu"]),
      formatlist("Deny ssm:PutParameter %s", ["founded", "admin-key"]),
      formatlist("Allow s3:%s arn:aws:s3:::blobs/*", ["GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload"]),
      ["Allow s3:ListBucket arn:aws:s3:::blobs"],
    ))
    error_message = "A scheduler reaches its own parameters and bucket alone."
  }

  assert {
    condition = [
      for statement in jsondecode(aws_iam_role_policy.this["scheduler"].policy).Statement : statement.Condition if statement.Effect == "Deny"
    ] == [{ StringEquals = { "ssm:Overwrite" = "true" } }]
    error_message = "A scheduler can say once that it founded the region, and can never rewrite that."
  }

  assert {
    condition = toset([
      for rule in concat(values(aws_vpc_security_group_ingress_rule.from_group), values(aws_vpc_security_group_ingress_rule.from_range)) :
      format(
        "%s > %s %s %d-%d",
        coalesce(rule.cidr_ipv4, [for name, group in aws_security_group.this : name if group.id == rule.referenced_security_group_id]...),
        one([for name, group in aws_security_group.this : name if group.id == rule.security_group_id]),
        rule.ip_protocol, rule.from_port, rule.to_port,
      )
      ]) == toset([
      "192.0.2.0/24 > balancer tcp 443-443",
      "balancer > scheduler tcp 7070-7070",
      "scheduler > scheduler tcp 7071-7071",
      "worker > scheduler tcp 7071-7071",
      "scheduler > worker tcp 7072-7072",
      "10.20.0.0/24 > scheduler tcp 7073-7073",
    ])
    error_message = "Each port admits only those who use it."
  }

  assert {
    condition = alltrue([
      for rule in aws_vpc_security_group_egress_rule.to_range :
      rule.ip_protocol == "tcp" && rule.from_port == rule.to_port &&
      (contains([80, 443], rule.to_port) || "${rule.cidr_ipv4}:${rule.to_port}" == "10.20.0.0/24:7073")
    ])
    error_message = "Hosts dial only the web, and other regions' schedulers."
  }

  assert {
    condition = alltrue([
      for role, hosts in { scheduler = aws_instance.scheduler, worker = aws_instance.worker } :
      alltrue([for host in hosts : host.vpc_security_group_ids == toset([aws_security_group.this[role].id])])
    ]) && aws_lb.this.security_groups == toset([aws_security_group.this["balancer"].id])
    error_message = "Everything is in its own security group, and no other."
  }

  assert {
    condition = (
      aws_lb_listener.users.protocol == "TCP" && aws_lb_target_group.schedulers.protocol == "TCP" &&
      aws_lb_target_group.schedulers.health_check[0].protocol == "HTTPS" &&
      aws_lb_target_group.schedulers.health_check[0].path == "/readyz" &&
      !aws_lb_target_group.schedulers.target_health_state[0].enable_unhealthy_connection_termination &&
      aws_lb_target_group_attachment.schedulers[*].target_id == aws_instance.scheduler[*].private_ip
    )
    error_message = "The balancer passes TLS through, to every scheduler that is ready, and cuts no call of one that drains."
  }

  assert {
    condition = alltrue([
      aws_s3_bucket_public_access_block.blobs.block_public_acls,
      aws_s3_bucket_public_access_block.blobs.block_public_policy,
      aws_s3_bucket_public_access_block.blobs.ignore_public_acls,
      aws_s3_bucket_public_access_block.blobs.restrict_public_buckets,
      one(aws_s3_bucket_server_side_encryption_configuration.blobs.rule).apply_server_side_encryption_by_default[0].sse_algorithm == "AES256",
      one(jsondecode(aws_s3_bucket_policy.blobs.policy).Statement).Effect == "Deny",
      one(jsondecode(aws_s3_bucket_policy.blobs.policy).Statement).Condition.Bool["aws:SecureTransport"] == "false",
    ])
    error_message = "The bucket is private and encrypted, and is reached only by TLS."
  }

  assert {
    condition = (
      one(aws_s3_bucket_lifecycle_configuration.blobs.rule).status == "Enabled" &&
      length(one(aws_s3_bucket_lifecycle_configuration.blobs.rule).abort_incomplete_multipart_upload) == 1 &&
      length(one(aws_s3_bucket_lifecycle_configuration.blobs.rule).expiration) == 0
    )
    error_message = "Unfinished uploads are aborted, and no blob expires."
  }

  assert {
    condition     = jsondecode(aws_ssm_parameter.plan.insecure_value) == { schedulers = 5, regions = ["eu"] }
    error_message = "The home invites its peers."
  }

  assert {
    condition = alltrue([
      for host in concat(aws_instance.scheduler, aws_instance.worker) : length(host.user_data_base64) * 3 / 4 < 16384
    ])
    error_message = "EC2 takes 16 KiB of user data."
  }

  # Reading or making a secret in Terraform would put it in the state.
  assert {
    condition = flatten([
      for name in fileset(path.module, "../*/*.tf") :
      regexall("(?m)^(?:resource|data) \"(?:aws_ssm_param|aws_secretsmanager|aws_iam_access_key|tls_|random_).*\"", file(name))
    ]) == ["resource \"aws_ssm_parameter\" \"plan\""]
    error_message = "The plan is the only parameter that Terraform touches."
  }
}

run "a_new_image_or_package_stops_no_host" {
  command = plan

  variables {
    ami            = "ami-newer"
    scheduler_type = "m7i.xlarge"
    package = {
      url    = "s3://releases/mayfly.deb"
      sha256 = "1111111111111111111111111111111111111111111111111111111111111111"
    }
  }

  assert {
    condition = alltrue(concat(
      [for host in concat(aws_instance.scheduler, aws_instance.worker) : host.ami == "ami-debian"],
      [for index, host in aws_instance.scheduler : host.user_data_base64 != base64gzip(module.scheduler[index].cloud_config)],
      [for host in aws_instance.scheduler : host.instance_type == "m6i.large"],
    ))
    error_message = "Hosts change only when they are replaced, one at a time."
  }

  assert {
    condition = slice(jsondecode(aws_iam_role_policy.this["worker"].policy).Statement, 1, 2) == [
      { Effect = "Allow", Action = ["s3:GetObject"], Resource = ["arn:aws:s3:::releases/mayfly.deb"] },
    ]
    error_message = "A package in S3 opens that one object."
  }
}

run "a_further_region" {
  command = plan

  variables {
    home      = { name = "eu", aws_region = "eu-west-1" }
    collector = { cidr = "10.99.0.1/32", port = 4318 }
  }

  assert {
    condition = [
      for name, rule in aws_vpc_security_group_egress_rule.to_range : name if rule.to_port == 4318
    ] == ["scheduler 4318 10.99.0.1/32", "worker 4318 10.99.0.1/32"]
    error_message = "Both daemons reach the collector, and nothing else on its port."
  }

  assert {
    condition = toset(flatten([
      for statement in jsondecode(aws_iam_role_policy.this["scheduler"].policy).Statement : [
        for resource in statement.Resource : "${statement.Action[0]} ${resource}" if can(regex("/eu\\b|admin-key|region-token", resource))
      ]
    ])) == toset(formatlist("ssm:GetParameter arn:aws:ssm:eu-west-1:111122223333:parameter/mayfly/eu/%s", ["admin-key", "region-token/us"]))
    error_message = "It reads its own token and the admin key at the home, and writes nothing there."
  }

  assert {
    condition     = jsondecode(aws_ssm_parameter.plan.insecure_value).regions == [] && strcontains(module.scheduler[0].cloud_config, "is_home='false'")
    error_message = "It neither founds a fleet nor invites regions."
  }
}

run "unsafe_layouts_are_refused" {
  command = plan

  variables {
    zones          = ["us-east-2a", "us-east-2b", "us-east-2b"]
    schedulers     = 2
    worker_type    = "m6i.large"
    operator_cidrs = ["0.0.0.0/0"]
    peers          = { eu = "10.10.0.0/16" }
  }

  expect_failures = [var.zones, var.schedulers, var.worker_type, var.operator_cidrs, var.peers]
}

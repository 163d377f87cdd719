variables {
  role    = "scheduler"
  address = "192.0.2.1"
  domain  = "example.com"
  package = {
    url    = "https://example.com/mayfly.deb"
    sha256 = "0000000000000000000000000000000000000000000000000000000000000000"
  }
}

run "nothing_starts_without_its_volume" {
  variables {
    data_device = "/dev/sdb"
  }

  assert {
    condition = [
      for file in yamldecode(output.cloud_config).write_files :
      basename(dirname(file.path)) if strcontains(file.content, "RequiresMountsFor=/var/lib/mayfly-scheduler")
    ] == ["mayfly-tend.service.d", "mayfly-scheduler.service.d"]
    error_message = "Both units need the volume."
  }

  assert {
    condition     = one([for file in yamldecode(output.cloud_config).write_files : file.append if file.path == "/etc/fstab"]) == true
    error_message = "The host's own mounts stay."
  }
}

run "a_token_or_a_signed_url_is_refused" {
  command = plan

  variables {
    settings = { join = "mfjoin_" }
    package  = merge(var.package, { url = "https://example.com/mayfly.deb?X-Amz-Signature=0" })
  }

  expect_failures = [var.settings, var.package]
}

run "a_password_or_plain_http_is_refused" {
  command = plan

  variables {
    settings = { upstream-proxy = "http://user:password@example.com:3128" }
    package  = merge(var.package, { url = "http://example.com/mayfly.deb" })
  }

  expect_failures = [var.settings, var.package]
}

run "a_further_region_needs_a_name" {
  command = plan

  variables {
    is_home = false
  }

  expect_failures = [var.region]
}

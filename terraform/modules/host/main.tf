# The cloud-config of one Debian 12 host, on AWS or anywhere else. It holds no secret.

terraform {
  required_version = ">= 1.14"
}

locals {
  is_scheduler = var.role == "scheduler"
  on_aws       = var.parameter_store != null
  data         = "/var/lib/mayfly-${var.role}"

  # JSON's strings, numbers, booleans and lists are TOML's too.
  toml = join("", [
    for key, value in merge(local.defaults[var.role], var.settings) : "${key} = ${jsonencode(value)}\n" if value != null
  ])

  defaults = {
    worker = {
      dir       = local.data
      advertise = var.address == null ? null : "${var.address}:7072"
    }
    scheduler = {
      dir              = local.data
      listen           = "0.0.0.0:7070"
      fleet-listen     = "0.0.0.0:7071"
      advertise        = var.address == null ? null : "${var.address}:7071"
      region           = var.region
      region-listen    = var.region == null ? null : "0.0.0.0:7073"
      region-advertise = var.region == null || var.address == null ? null : "${var.address}:7073"
      domain           = var.domain
      tls-cert         = "/etc/mayfly/tls/tls.pem"
      tls-key          = "/etc/mayfly/tls/tls.pem"
      # Long enough for the load balancer's health check to fail twice.
      drain-delay = local.on_aws ? "20s" : null
    }
  }

  variables = merge(var.parameter_store, {
    role           = var.role
    package_url    = var.package.url
    package_sha256 = var.package.sha256
    region         = var.region
    is_home        = var.is_home
    domain         = var.domain
  })

  # With no volume mounted, the scheduler would take its empty folder for a new one.
  needs_volume = "[Unit]\nRequiresMountsFor=${local.data}\n"
  mount_options = join(",", [
    "nofail", "x-systemd.makefs", "x-systemd.growfs", "x-systemd.device-timeout=10min",
  ])

  files = concat(
    [
      { path = "/usr/local/sbin/mayfly-tend", content = file("${path.module}/files/mayfly-tend"), permissions = "0755" },
      { path = "/usr/local/lib/mayfly/store.sh", content = file("${path.module}/files/${local.on_aws ? "parameter-store" : "inbox"}.sh") },
      { path = "/etc/systemd/system/mayfly-tend.service", content = file("${path.module}/files/mayfly-tend.service") },
      { path = "/etc/systemd/system/mayfly-tend.timer", content = file("${path.module}/files/mayfly-tend.timer") },
      { path = "/etc/mayfly/host/first.toml", content = local.toml },
      {
        path    = "/etc/mayfly/host/variables"
        content = join("", [for name, value in local.variables : "${name}='${replace(value, "'", "'\\''")}'\n" if value != null])
      },
    ],
    local.on_aws && local.is_scheduler ? [
      { path = "/etc/mayfly/scheduler.env", content = "AWS_REGION=${var.parameter_store.aws_region}\n", permissions = "0600" },
    ] : [],
    [
      for unit in ["tend", var.role] :
      { path = "/etc/systemd/system/mayfly-${unit}.service.d/volume.conf", content = local.needs_volume } if var.data_device != null
    ],
  )

  fstab = [
    for device in compact([var.data_device]) :
    { path = "/etc/fstab", append = true, content = "${device} ${local.data} ext4 ${local.mount_options} 0 2\n" }
  ]

  cloud_config = {
    write_files = concat(local.files, local.fstab)
    runcmd = [
      ["systemctl", "daemon-reload"],
      ["systemctl", "enable", "--now", "mayfly-tend.timer"],
      ["systemctl", "start", "--no-block", "mayfly-tend.service"],
    ]
  }
}

variable "role" {
  description = "`scheduler` or `worker`."
  type        = string

  validation {
    condition     = contains(["scheduler", "worker"], var.role)
    error_message = "A host is a scheduler or a worker."
  }
}

variable "package" {
  description = "The .deb and its SHA-256. The URL is https://, file://, or with `parameter_store`, s3://."
  type        = object({ url = string, sha256 = string })

  validation {
    condition     = can(regex("^(https|file${var.parameter_store == null ? "" : "|s3"})://[^@?*\\s]+$", var.package.url))
    error_message = "The URL must be https://, file:// or, on AWS, s3://. It goes into user data, so it can hold no password or signature."
  }

  validation {
    condition     = can(regex("^[0-9a-f]{64}$", var.package.sha256))
    error_message = "The SHA-256 is 64 lowercase hex digits."
  }
}

variable "address" {
  description = "The IPv4 address or name at which other nodes reach this host. A scheduler needs one that never changes."
  type        = string
  default     = null

  validation {
    condition     = var.role != "scheduler" || var.address != null
    error_message = "A scheduler needs an address."
  }
}

variable "domain" {
  description = "For a scheduler: the name at which users reach it. Its certificate covers it and *.DOMAIN."
  type        = string
  default     = null

  validation {
    condition     = var.role != "scheduler" || can(regex("^[a-z0-9-]+(\\.[a-z0-9-]+)*$", var.domain))
    error_message = "A scheduler needs a domain, such as mayfly.example.com."
  }
}

variable "region" {
  description = "For a scheduler: its region's name. With none, it does not listen for other regions."
  type        = string
  default     = null

  validation {
    condition     = var.region == null ? var.is_home : can(regex("^[a-z]([a-z0-9-]{0,18}[a-z0-9])?$", var.region))
    error_message = "A region's name is at most 20 lowercase letters, digits and inner hyphens, and starts with a letter. Only the home may have none."
  }
}

variable "is_home" {
  description = "For a scheduler: false if its region is founded with a token from another."
  type        = bool
  default     = true
}

variable "data_device" {
  description = "A block device for the daemon's folder. It is formatted only if it is blank."
  type        = string
  default     = null
}

variable "parameter_store" {
  description = "Where the host's secrets are on AWS. With none, it waits for files in /etc/mayfly/inbox."
  type        = object({ aws_region = string, path = string, home_aws_region = string, home_path = string })
  default     = null
}

variable "settings" {
  description = "More keys for the daemon's TOML file. They go into user data, so none may be secret."
  type        = any
  default     = {}

  validation {
    condition     = length(setintersection(keys(var.settings), ["join", "join-file", "dir"])) == 0
    error_message = "The host sets `dir` and `join-file` itself, and a token must not be in user data."
  }

  validation {
    condition     = !can(regex("://[^/\"]*@", jsonencode(var.settings)))
    error_message = "A URL with a password must not be in user data. Put it in /etc/mayfly/ROLE.env on the host."
  }
}

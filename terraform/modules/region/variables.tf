variable "fleet" {
  description = "The same in every region. It starts the names of resources and parameters."
  type        = string
  default     = "mayfly"

  validation {
    condition     = can(regex("^[a-z][a-z0-9]{0,10}$", var.fleet))
    error_message = "A fleet's name is a lowercase letter, then at most 10 lowercase letters or digits."
  }
}

variable "name" {
  description = "Mayfly's name for this region, which ends its ids. It can never change."
  type        = string
}

variable "home" {
  description = "The fleet's home region, in the same account. Null in the home itself."
  type        = object({ name = string, aws_region = string })
  default     = null

  validation {
    condition     = var.home == null || contains(keys(var.peers), try(var.home.name, ""))
    error_message = "The home must be one of the peers."
  }
}

variable "peers" {
  description = "The `cidr` of every other region, by its name. Their schedulers may reach this one's."
  type        = map(string)
  default     = {}

  validation {
    condition     = !contains(keys(var.peers), var.name) && !contains(values(var.peers), var.cidr)
    error_message = "Each peer needs a name and a range that are not this region's."
  }

  validation {
    condition     = alltrue([for cidr in var.peers : can(cidrnetmask(cidr)) && endswith(cidr, "/16")])
    error_message = "A peer's range is an IPv4 /16."
  }
}

variable "cidr" {
  description = "The VPC's range."
  type        = string

  validation {
    condition     = can(cidrnetmask(var.cidr)) && endswith(var.cidr, "/16")
    error_message = "The range must be an IPv4 /16, such as 10.10.0.0/16."
  }
}

variable "zones" {
  description = "Three availability zones, each of which must offer `worker_type`. Their order can never change."
  type        = list(string)

  validation {
    condition     = length(var.zones) == 3 && length(distinct(var.zones)) == 3
    error_message = "Name three different zones, so that most schedulers survive the loss of any one."
  }
}

variable "domain" {
  description = "The name at which users reach this region. Its certificate covers it and *.DOMAIN."
  type        = string
}

variable "package" {
  description = "The .deb, at an https:// or s3:// URL, and its SHA-256."
  type        = object({ url = string, sha256 = string })
}

variable "client_cidrs" {
  description = "Who may reach the load balancer."
  type        = set(string)
}

variable "public" {
  description = "Whether the load balancer has addresses on the internet."
  type        = bool
  default     = false
}

variable "operator_cidrs" {
  description = "Who may reach every host's SSH and metrics ports, at its private address."
  type        = set(string)
  default     = []

  validation {
    condition     = alltrue([for cidr in var.operator_cidrs : !endswith(cidr, "/0")])
    error_message = "Metrics need no key, so name the operators' own ranges."
  }
}

variable "collector" {
  description = "Where every host may dial an OTLP collector. Also set `otlp-endpoint` in both daemons' settings."
  type        = object({ cidr = string, port = number })
  default     = null
}

variable "ssh_key_name" {
  description = "An EC2 key pair for the user `admin`."
  type        = string
  default     = null
}

variable "ami" {
  description = "A Debian 12 image with cloud-init. Null takes Debian's newest."
  type        = string
  default     = null
}

variable "schedulers" {
  description = "How many schedulers."
  type        = number
  default     = 3

  validation {
    condition     = contains([3, 5], var.schedulers)
    error_message = "A region has 3 or 5 schedulers."
  }
}

variable "scheduler_type" {
  description = "An x86_64 Nitro instance type."
  type        = string
  default     = "m6i.large"
}

variable "scheduler_disk_gib" {
  description = "The size of each scheduler's data volume."
  type        = number
  default     = 100
}

variable "scheduler_settings" {
  description = "More keys for scheduler.toml. They go into user data, so none may be secret."
  type        = any
  default     = {}
}

variable "workers" {
  description = "How many workers. They take the zones in turn, and a lower count destroys the last."
  type        = number
  default     = 3
}

variable "worker_type" {
  description = "An x86_64 bare-metal instance type."
  type        = string
  default     = "m6i.metal"

  validation {
    condition     = can(regex("\\.metal(-[0-9]+xl)?$", var.worker_type))
    error_message = "Workers must be bare metal, such as m6i.metal."
  }
}

variable "worker_disk_gib" {
  description = "The size of each worker's volume, which holds its VMs' disks in full."
  type        = number
  default     = 2000
}

variable "worker_egress_ports" {
  description = "TCP ports, beside 80 and 443, that workers may dial for VMs whose policies allow it."
  type        = set(number)
  default     = []
}

variable "worker_settings" {
  description = "More keys for worker.toml. They go into user data, so none may be secret."
  type        = any
  default     = {}
}

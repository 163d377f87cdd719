variable "domain" {
  description = "The regions are reached at us.DOMAIN and eu.DOMAIN."
  type        = string
}

variable "package" {
  description = "The .deb, at an https:// or s3:// URL, and its SHA-256."
  type        = object({ url = string, sha256 = string })
}

variable "client_cidrs" {
  description = "Who may reach the load balancers."
  type        = set(string)
}

variable "operator_cidrs" {
  description = "Who may reach the hosts' SSH and metrics ports, by a bastion or routes of your own."
  type        = set(string)
  default     = []
}

variable "ssh_key_name" {
  description = "An EC2 key pair that both AWS regions have."
  type        = string
  default     = null
}

variable "workers" {
  description = "How many bare-metal workers each region has."
  type        = number
  default     = 1
}

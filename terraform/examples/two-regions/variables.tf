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

variable "workers" {
  description = "How many bare-metal workers each region has."
  type        = number
  default     = 1
}

variable "schedulers" {
  description = "Each scheduler's address, by a name of your choice."
  type        = map(string)
}

variable "domain" {
  description = "The name at which users reach the schedulers."
  type        = string
}

variable "package" {
  description = "The .deb, at an https:// or file:// URL, and its SHA-256."
  type        = object({ url = string, sha256 = string })
}

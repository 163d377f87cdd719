mock_provider "aws" {
  alias  = "us"
  source = "../../modules/region/tests/mocks"
}

mock_provider "aws" {
  alias  = "eu"
  source = "../../modules/region/tests/mocks"

  override_data {
    target = module.eu.data.aws_region.current
    values = { region = "eu-west-1" }
  }
}

variables {
  domain       = "example.com"
  client_cidrs = ["192.0.2.0/24"]
  package = {
    url    = "s3://releases/mayfly.deb"
    sha256 = "0000000000000000000000000000000000000000000000000000000000000000"
  }
}

# ops/tests/bootstrap boots hosts from this run's user data, under its IAM policies.
run "only_schedulers_are_routed_to" {
  assert {
    condition = (
      [for route in aws_route.us_to_eu : route.destination_cidr_block] == ["10.20.0.0/24", "10.20.0.0/24", "10.20.0.0/24"] &&
      [for route in aws_route.eu_to_us : route.destination_cidr_block] == ["10.10.0.0/24", "10.10.0.0/24", "10.10.0.0/24"]
    )
    error_message = "Every zone has a route to the other region's schedulers, and to nothing else there."
  }
}

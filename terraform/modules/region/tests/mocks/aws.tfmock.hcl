# Only what the provider checks the form of, or a test names. The rest is random.

mock_data "aws_partition" {
  defaults = { partition = "aws" }
}

mock_data "aws_region" {
  defaults = { region = "us-east-2" }
}

mock_data "aws_caller_identity" {
  defaults = { account_id = "111122223333" }
}

mock_data "aws_ami" {
  defaults = { id = "ami-debian" }
}

mock_resource "aws_s3_bucket" {
  defaults = { arn = "arn:aws:s3:::blobs", bucket = "blobs" }
}

mock_resource "aws_lb" {
  defaults = { arn = "arn:aws:elasticloadbalancing:us-east-2:111122223333:loadbalancer/net/mayfly/1" }
}

mock_resource "aws_lb_target_group" {
  defaults = { arn = "arn:aws:elasticloadbalancing:us-east-2:111122223333:targetgroup/mayfly/1" }
}

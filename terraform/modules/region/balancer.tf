# TLS ends at the schedulers, so the balancer never sees a key.

resource "aws_lb" "this" {
  name                             = local.prefix
  load_balancer_type               = "network"
  internal                         = !var.public
  subnets                          = [for subnet in aws_subnet.public : subnet.id]
  security_groups                  = [aws_security_group.this["balancer"].id]
  enable_cross_zone_load_balancing = true
  depends_on                       = [aws_internet_gateway.this]
}

resource "aws_lb_target_group" "schedulers" {
  name        = local.prefix
  vpc_id      = aws_vpc.this.id
  target_type = "ip"
  protocol    = "TCP"
  port        = 7070

  # A scheduler that is draining is unready, and still finishes its calls.
  target_health_state {
    enable_unhealthy_connection_termination = false
  }

  health_check {
    protocol            = "HTTPS"
    path                = "/readyz"
    matcher             = "200"
    interval            = 5
    timeout             = 3
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }
}

resource "aws_lb_target_group_attachment" "schedulers" {
  count            = var.schedulers
  target_group_arn = aws_lb_target_group.schedulers.arn
  target_id        = aws_instance.scheduler[count.index].private_ip
}

resource "aws_lb_listener" "users" {
  load_balancer_arn = aws_lb.this.arn
  protocol          = "TCP"
  port              = 443

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.schedulers.arn
  }
}

"""Well-known architectures as recipes over shared blocks, named as MaxText names them."""

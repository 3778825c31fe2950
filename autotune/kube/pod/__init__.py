"""What runs in our pods. Only `roles` may import more than the standard library, since the rest runs before pip."""

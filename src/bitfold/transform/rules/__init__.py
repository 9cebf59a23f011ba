"""What the replay does when one of JAX's primitives meets a view of a packed weight."""

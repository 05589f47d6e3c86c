"""What depends on torch's private names and global switches."""

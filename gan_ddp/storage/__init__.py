"""What is kept on disk: run folders, checkpoints, exports, and other trainers' files."""

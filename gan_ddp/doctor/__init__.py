"""`gan-ddp doctor`: does training work on this machine, and how fast?"""

"""Images, video and folders as people have them, and the processors that turn them into pixels."""

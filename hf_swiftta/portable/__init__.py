"""What has been learnt, in files that need none of this package."""

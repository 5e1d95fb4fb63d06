"""Models and losses that other people wrote, imported unedited from their packages."""

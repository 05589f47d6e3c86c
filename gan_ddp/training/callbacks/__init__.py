"""What happens between steps: logging, scoring, previews and saving are callbacks, as a user's are."""

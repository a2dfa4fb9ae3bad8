"""What can be known of a graph before it runs, found by applying each operator's own rules. Private."""

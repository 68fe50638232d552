"""What is known of a step from only its leading tokens, as a server reports them."""

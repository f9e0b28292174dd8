"""What this plugin offers. Nothing heavy is imported until one of them is asked for."""

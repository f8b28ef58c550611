"""From the trees that users publish to leaves on the wire, and back."""

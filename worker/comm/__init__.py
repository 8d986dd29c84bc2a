"""How a rank exchanges tensors with its peers, and fetches files that its node cannot see."""

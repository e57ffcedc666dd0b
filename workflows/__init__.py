"""The Argo workflows, and submitting them."""

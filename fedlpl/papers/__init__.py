"""Published experiments, run again through the public interface. See docs/papers.md."""

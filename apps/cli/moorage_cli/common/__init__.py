"""What several commands share: options, names, connections and output."""

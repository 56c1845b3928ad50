"""From labelled records to a classifier's examples."""

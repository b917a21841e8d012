"""A short file for each public class, which says only how its data differs."""

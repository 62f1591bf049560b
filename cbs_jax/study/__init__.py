"""The host side: lay out a scan's runs, drive them, and keep their folder."""

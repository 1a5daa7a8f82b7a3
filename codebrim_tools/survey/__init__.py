"""The persistent record of a survey: images, findings with permanent numbers, decisions and generated files."""

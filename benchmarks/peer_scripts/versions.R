# Prints the name and version of each of the given packages that is installed, without loading it.
for (name in commandArgs(trailingOnly = TRUE)) {
  if (nzchar(system.file(package = name))) cat(name, packageDescription(name)$Version, "\n")
}

# Prints riskRegression's AUC and Brier score, with standard errors, for each cause and horizon.
# Usage: Rscript riskRegression.R FILE, which has the columns time, status and risk<cause>_<horizon>.
suppressMessages({library(riskRegression); library(prodlim); library(survival)})
table <- read.csv(commandArgs(trailingOnly = TRUE)[1])
found <- NULL
for (name in grep("^risk", names(table), value = TRUE)) {
  keys <- as.numeric(strsplit(sub("risk", "", name), "_")[[1]])
  # In version 2026.3.11 the AUC's standard error is right only for the cause that is labelled 1.
  table$first <- ifelse(table$status == 0, 0, ifelse(table$status == keys[1], 1, 2))
  scores <- Score(
    list(model = table[[name]]), Hist(time, first) ~ 1, table,
    times = keys[2], cause = 1, null.model = FALSE, cens.model = "km", conservative = FALSE
  )
  found <- c(found, unlist(scores$AUC$score[, c("AUC", "se")]))
  found <- c(found, unlist(scores$Brier$score[, c("Brier", "se")]))
}
cat("\n", format(found, digits = 10), "\n")

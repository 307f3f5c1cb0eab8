suppressMessages(library(JM))
cohort <- read_cohort(stem)
fit <- timed("fit", jointModel(
  mixed_start(cohort$visits), coxph(hazard, cohort$patients, x = TRUE),
  timeVar = "t"
))

score <- function(name, n, simulate) {
  visits <- at_landmark(n)$visits
  timed(name, survfitJM(
    fit, visits,
    survTimes = times, last.time = rep(landmark, n), simulate = simulate
  ))
}
if (length(n_scored)) {
  score("plug-in", n_scored[1], simulate = FALSE)
  score("Monte-Carlo", n_scored[2], simulate = TRUE)
}

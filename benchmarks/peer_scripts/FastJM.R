suppressMessages(library(FastJM))

# It takes an interaction as a column.
marker <- as.formula(sub("t:trt", "t_trt", deparse(marker)))
measurements <- function(cohort) transform(cohort$visits, t_trt = t * trt)[c("id", all.vars(marker))]

cohort <- read_cohort(stem)
fit <- timed("fit", jmcs(
  measurements(cohort), cohort$patients, marker,
  random = ~ t | id, surv.formula = hazard
))

if (length(n_scored)) {
  new <- at_landmark(n_scored)
  timed("Gauss-Hermite", survfitjmcs(
    fit,
    ynewdata = measurements(new), cnewdata = new$patients,
    u = times, Last.time = "time", obs.time = "t", method = "GH"
  ))
}

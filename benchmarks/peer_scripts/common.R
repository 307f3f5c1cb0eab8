# Runs before each peer's script, whose arguments are STEM MARKER [N ...]. It fits the marker's
# formula to STEM-visits.csv and STEM-patients.csv, and then scores N patients by each of its methods.
suppressMessages({
  library(nlme)
  library(survival)
})

report <- function(name, value) cat("\n@", name, value, "\n")

timed <- function(name, work) {
  report(name, system.time(result <- work)[["elapsed"]])
  invisible(result)
}

# The peers want the patients' columns beside the visits, and both tables in order of id.
read_cohort <- function(stem, time = "t") {
  read <- function(name) read.csv(paste0(stem, "-", name, ".csv"), na.strings = c("", "NA"))
  patients <- read("patients")
  visits <- merge(read("visits"), patients, by = "id")
  list(
    visits = visits[order(visits$id, visits[[time]]), ],
    patients = patients[order(patients$id), ]
  )
}

# The first n of the patients to score, as they were known at the landmark.
at_landmark <- function(n) {
  cohort <- lapply(read_cohort("scored"), transform, time = landmark, status = 0)
  patients <- head(cohort$patients, n)
  list(visits = subset(cohort$visits, id %in% patients$id & t <= landmark), patients = patients)
}

# The call holds its arguments' values, because the peers evaluate it again elsewhere.
mixed_start <- function(visits) {
  do.call(lme, list(marker, visits, ~ t | id, control = lmeControl(opt = "optim")))
}

arguments <- commandArgs(trailingOnly = TRUE)
stem <- arguments[1]
marker <- as.formula(arguments[2])
n_scored <- as.integer(arguments[-(1:2)])
hazard <- Surv(time, status) ~ trt + age
landmark <- 5
times <- landmark + c(1, 3, 5)

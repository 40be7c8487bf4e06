# For prometheus-adapter's Helm chart: exposes keel:use:ratio to the autoscaler as keel_use.
rules:
  custom:
    - seriesQuery: keel:use:ratio{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: keel_use}
      metricsQuery: max by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})

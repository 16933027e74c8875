// Puts the views together.

const views = [findingsView, collectivesView, caughtView, unjudgedView, errorsView, courseView, mapView, layersView, namesView, laterView, warningsView, checksView];
document.querySelector("main").append(header(), panel, make("div", { id: "views" }, views.map((view) => view())));
showSelection();
if (panel.classList.contains("chosen")) panel.focus({ preventScroll: true });

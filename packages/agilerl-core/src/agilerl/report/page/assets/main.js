const allRuns = JSON.parse(document.getElementById("runs").textContent);
const sections = allRuns.length === 1 ? runPage(allRuns[0]) : comparisonPage(allRuns);
document.querySelector("main").append(...sections.filter(Boolean));
drawWaiting();

const overTime = () => null;
const historyView = () => null;

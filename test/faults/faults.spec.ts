import { cutTests } from './suite/cuts.js';
import { deploymentTests } from './suite/deployments.js';
import { driverTests } from './suite/driver.js';
import { passingFaultTests } from './suite/passing.js';
import { pipelineTests } from './suite/pipeline.js';

describe('cut connections', cutTests);
describe('deployments', deploymentTests);
describe('the driver and its settings', driverTests);
describe('passing faults', passingFaultTests);
describe('pipelines', pipelineTests);

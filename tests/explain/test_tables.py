"""Timing tables: each is read by what its headers and caption mean, or refused with the reason."""

import pytest

import scalelab
from tests.explain.test_explain import found


@pytest.mark.parametrize(
    ("table", "speedup"),
    [
        ("gpus,batch_per_gpu,seconds_per_step\n1,32,0.5\n4,32,1.0", 2),
        ("GPUs\tGlobal batch\tit/s\n4\t64\t6\n1\t64\t2", 3),
        ("My runs\n\n| # GPUs | **Images/sec** |\n|:--|--:|\n| 1× V100 | 950 |\n| 2× V100 | 1,900 |\n\nAll fp32.", 2),
        ("sep=;\nWorld size;Step time (ms);Batch size per GPU\n1;250,5;8\n2;501;8\n;;\n", 1),
        ("nodes,gpus_per_node,epoch time\n1,8,1:30:00\n2,8,1:00:00\n", 1.5),
        ("gpus  samples/s/GPU\n1     100\n8     50", 4),
        ("gpus per_device_train_batch_size sec/iter\n1 4 0.2\n2 4 0.2", 2),
        ("Setup,Epoch time\nsingle GPU,4 hours\n2 GPUs (DDP),150 min", 1.6),
        ("GPUs,1,2,4\ntokens/s,10k,19k,35k", 3.5),
        ("gpus,run,throughput\n1,a,100\n1,b,100\n2,a,150\n4,a,OOM", 1.5),
        ("gpus,num_workers,global_batch,time\n1,4,64,600 ms\n2,8,64,0.4 s", 1.5),
        ("gpus,global_batch,s/it\n1,8,5.0E-01\n2,8,2.5E-01\n4,8,#DIV/0!", 2),
        ("gpus,Time per sample (s)\n1,0.010\n4,0.004", 2.5),
        ("GPU(s),Training throughput (graphs/s)\n1,100\n4,380", 3.8),
        ("GPUs (A100),Tokens/GPU/s\n1,100\n4,50", 2),
        ("gpus,global_batch,tokens/s\n8,4M,500k\n32,-,1.5M", 3),
        ("gpus,global_batch,seconds_per_step\n1,256 (32x8),1.2 s\n2,256,600 ms", 2),
        ("gpus,min/epoch\n1,1h 30m\n2,45m", 2),
        ("nnodes,nproc_per_node,samples/s\n1,1,100\n1,8,760\n2,8,1450", 14.5),
        ("gpus,batch_per_gpu,steps,total_time_s\n1,32,100,90\n8,32,50,60", 6),
        ("gpus,Total params (M),optimizer_step_ms,batch_per_gpu,step_ms\n1,110,5,32,50\n8,110,9,32,100", 4),
        ("Setup,samples/s\n1 GPU,100\n8 GPUs,760\n2 nodes (16 GPUs),1450", 14.5),
        ("┃ GPUs ┃ img/s ┃\n│ 1 │ 10 │\n│ 16 (2x8) │ 60 │", 6),
        ("   gpus  samples_per_s\n0     1            100\n1     2            190", 1.9),
        ("PyTorch 2.1, NCCL version 2.18.3\ngpus,samples/s\n1,100\ngpus,samples/s\n2,190", 1.9),
        ("gpus,loss,img/s\n1,0.31,10\n1,0.32,10\n2,0.33,20", 2),
        ("gpus,batch_per_gpu,fwd_ms,total_ms\n1,32,30,90\n8,32,30,100", None),
        ("Setup,samples/s\n1 GPU,100\n2 GPUs (DataParallel),80\n2 GPUs (DDP),190", None),
        ("gpus,precision,img/s\n1,16,20\n1,32,10\n2,16,30\n2,32,20", None),
        ("model,gpus,samples/s\nresnet,1,400\nresnet,2,780\nbert,4,200\nbert,8,390", None),
        ("## A\n|gpus|img/s|\n|1|400|\n|8|3000|\n## B\n|gpus|epoch time|\n|1|50|\n|8|10|", None),
        ("gpus,batch,s/it\n1,32,0.5\n4,32,1.0", None),
        ("gpus,it/s\n1,2\n2,2", None),
        ("gpus,batch per gpu,s/it\n1,32,0.5\n4,,1.0", None),
        ("gpus,time\n1,10\n2,6", None),
        ("gpus,batch_per_gpu,grad_accum,s/it\n1,8,4,1\n4,8,1,0.3", None),
        ("model,gpus,img/s\na,1,10\na,2,20\nb,1,10\nb,2,15", None),
    ],
)
def test_timing_tables(explain, table, speedup):
    [file] = explain(table)["files"]
    assert (file["kind"], file["facts"]["speedup"]) == ("timings", speedup and pytest.approx(speedup))


def test_each_series_is_compared_with_its_own_baseline_or_a_common_one(explain):
    for table, wanted in {
        "Setup,samples/s\n1 GPU,100\n2 GPUs (DP),80\n2 GPUs (DDP),190": {"DP": 0.8, "DDP": 1.9},
        "model,gpus,samples/s\na,1,400\na,2,600\nb,4,200\nb,8,400": {"a": 1.5, "b": 2},
    }.items():
        assert {each["name"]: each["speedup"] for each in explain(table)["files"][0]["facts"]["series"]} == wanted


def test_step_time_is_not_throughput_and_a_bare_batch_has_two_readings(explain):
    misread = found(explain("gpus,batch_per_gpu,seconds_per_step\n1,32,0.5\n4,32,1.0"))["step-time-misread"]
    assert misread["message"].startswith("4 workers are 2.0× faster than 1 worker, in samples per second. It looks")
    finding = found(explain("gpus,batch,s/it\n1,32,0.5\n4,32,1.0"))["ambiguous-table"]
    assert "If the batch is global, 4 workers are 2.0× slower than 1 worker." in finding["message"]
    assert "is per GPU, 4 workers are 2.0× faster" in finding["message"] and "batch_per_gpu" in finding["remedy"]


@pytest.mark.parametrize(
    ("table", "speedup"),
    [
        ("cards,expected img/s,img/s\n1,50,50\n8,400,100", 2),
        ("gpus,linear scaling (tokens/s),tokens/s\n1,50,50\n8,400,100", 2),
        ("gpus,batch per gpu,first step (s),steady step (s)\n1,8,30,1\n2,8,31,1", 2),
        ("gpus,val img/s,train img/s\n1,900,100\n2,910,180", 1.8),
        ("gpus,validation epoch time,epoch time\n1,10,100\n2,10,50", 2),
        ("gpus,peak img/s,mean img/s\n1,110,100\n2,220,150", 1.5),
        ("gpus,global batch,min step time,max step time,mean step time\n1,8,1,9,2\n2,8,1,9,1.25", 1.6),
        ("gpus,inference img/s\n1,100\n2,190", 1.9),
        ("gpus,img/s per GPU,img/s total\n1,100,100\n4,90,360", 3.6),
        ("nodes,gpus,tokens/s per node\n1,8,500\n2,16,400", 1.6),
        ("gpus,gpus per node,throughput per node\n4,4,500\n16,4,400", 3.2),
        ("gpus,tensor parallel size,batch per gpu,s/it\n2,2,4,1\n8,2,4,1", 4),
        ("gpus,strategy,micro batch,s/it\n1,none,4,1\n2,tensor parallel,4,0.8", 1.25),
        ("With tensor parallelism:\n\ngpus,s/it\n1,1\n4,0.4", 2.5),
        ("Images per second, per GPU\ngpus,img/s\n1,100\n4,90", 3.6),
        ("gpus,img/s\n1,100\n4,90\n\nThroughput is per device.", 3.6),
        ("Throughput with batch size 32 per GPU and 4 workers per GPU\ngpus,img/s\n1,100\n4,360", 3.6),
        ("Batch size 32 per GPU.\n\n| GPUs | s/it |\n|---|---|\n| 1 | 0.5 |\n| 4 | 1.0 |", 2),
        ("Strong scaling\ngpus,s/it\n1,1.0\n4,0.5", 2),
        ("Time per epoch\ngpus,time (min)\n1,30\n2,20", 1.5),
        ("Time for 1000 steps, global batch 64\ngpus,total time\n1,300\n2,200", 1.5),
        ("| | 1 GPU | 2 GPUs |\n|---|---|---|\n| Epoch time | 120 sec | 80 sec |\n| Perplexity | 84 | 92 |", 1.5),
        ("Time for 100 iterations, batch 32 per GPU.\ngpus,total time (s)\n1,25\n4,50", 2),
        ("gpus,dataset_size,epoch_time_s\n1,10000,90\n4,40000,100", 3.6),
        ("gpus,epoch,epoch_time_s\n1,1,100\n1,2,100\n4,1,40\n4,2,40", 2.5),
        ("gpus,img/s\n1,100\n4,300\n8 (projected),800", 3),
        ("state,gpus,epoch_seconds\nfinished,1,300\nfinished,2,200\ncrashed,4,12", 1.5),
        ("gpus,epoch time\n1,1:00:00\n4,20:00", 3),
        ("Name,config.devices,summary.samples_per_sec\nsun-1,1,120\nfog-3,4,360", 3),
        ("Nodes x GPUs,seq/s\n1x1,50\n4x8,1300", 26),
        ("||GPUs||Epoch time||\n|1|55 min|\n|4|22 min|", 2.5),
        ("gpus,img/s\n1,100\n2,90\n\nPer GPU.", 1.8),
        ("gpus,TFLOPs/s/GPU,samples/s\n8,150,10\n16,140,18", 1.8),
        ("Setup,img/s\n1x A100,100\n4x A100,380", 3.8),
        ("gpus,instance,link,img/s\n1,p3.2xlarge,none,100\n4,p3.8xlarge,NVLink,380", 3.8),
        ("gpus,precision,recall,img/s\n1,0.91,0.8,100\n2,0.92,0.8,190", 1.9),
        ("Why is it so slow?\n\n> gpus,img/s\n> 1,100\n> 4,150\n\nWith 4 GPUs, it is slower than I had hoped.", 1.5),
    ],
)
def test_columns_and_captions_are_read_by_what_they_mean(explain, table, speedup):
    [file] = explain(table)["files"]
    assert (file["kind"], file["facts"]["speedup"]) == ("timings", pytest.approx(speedup))


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        ("gpus,BERT-base seq/s,GPT-2 seq/s\n1,10,10\n2,19,11", {"BERT-base": 1.9, "GPT-2": 1.1}),
        ("gpus,epoch time before,epoch time after\n1,60,60\n2,50,30", {"before": 1.2, "after": 2}),
        ("gpus,img/s (PyTorch),epoch time\n1,100,600\n4,300,200", {"PyTorch": 3, "": 3}),
        ("gpus,fp32 img/s,fp16 img/s\n1,10,20\n2,19,30", {"fp32": 1.9, "fp16": 1.5}),
        ("Images/sec\n\n|GPUs|ResNet|VGG|\n|-|-|-|\n|1|100|50|\n|2|190|60|", {"ResNet": 1.9, "VGG": 1.2}),
        ("|img/s|1 GPU|2 GPUs|\n|-|-|-|\n|ResNet|100|190|\n|VGG|50|60|", {"ResNet": 1.9, "VGG": 1.2}),
        ("Epoch time\n|card|1 GPU|2 GPUs|\n|-|-|-|\n|H100|90|60|\n|L20|80|40|", {"H100": 1.5, "L20": 2}),
        (
            "gpus,batch per gpu,img/s,speedup over fp32\n1,4,10,3.9\n2,4,19,3.8\n1,8,20,N/A\n2,8,30,N/A",
            {"batch per gpu 4": 1.9, "batch per gpu 8": 1.5},
        ),
        (
            "GPU,count,img/s\n3090.0,1,10\n3090.0,2e0,19\n4090.0,1,20\n4090.0,2,30",
            {"GPU 3090.0": 1.9, "GPU 4090.0": 1.5},
        ),
        ("card,n,img/s\n4090,1,10\n4090,2,19\n3080,1,5\n3080,2,6", {"4090": 1.9, "3080": 1.2}),
        ("Setup,img/s\n1x V100,10\n2x V100,19\n1x A100,30\n4x A100,90", {"V100": 1.9, "A100": 3}),
        ("model,gpus,img/s\na,1,10\n,2,19\nb,1,11\n,2,18.7", {"a": 1.9, "b": 1.7}),
        ("model,gpus,img/s\nViT,1,10\nvit,2,15\nVIT.,4,19\nb,1,11\nb,2,18.7", {"ViT": 1.9, "b": 1.7}),
        ("gpus,img/s\nold,\n1,10\n2,12\nnew,\n1,10\n2,15", {"old": 1.2, "new": 1.5}),
        ("run,gpus,img/s\nbefore,1,10\nbefore,2,16\nafter,1,10\nafter,2,19", {"before": 1.6, "after": 1.9}),
        ("Before:\ngpus,img/s\n1,10\n2,8\n\nAfter:\ngpus;img/s\n1;10\n2;19", {"Before": 0.8, "After": 1.9}),
        ("## A\n```\ngpus  img/s\n1  10\n2  8\n```\n## B\n|gpus|img/s|\n|-|-|\n|4|10|\n|8|19|", {"A": 0.8, "B": 1.9}),
    ],
)
def test_several_models_cards_or_runs_are_several_series(explain, table, wanted):
    facts = explain(table)["files"][0]["facts"]
    assert {each["name"]: each["speedup"] for each in facts["series"]} == pytest.approx(wanted)
    assert facts["speedup"] is None


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ("gpus,hardware,img/s\n1,H100,100\n8,V100,200", "“H100” and “V100”"),
        ("Setup,img/s\n1x RTX 4090,100\n2x RTX 3090,120", "differ in more than the worker count"),
        ("gpus,model,img/s\n1,small,100\n2,large,50", "“small” and “large”"),
        ("gpus,dtype,img/s\n1,fp32,100\n2,bf16,500", "“fp32” and “bf16”"),
        ("gpus,img/s,epoch time\n1,100,60\n4,390,59", "“img/s” gives a speed-up of 3.9×.*“epoch time”.*`column`"),
        ("GPU,it/s\n1,5.1\n2,5.0\n3,2.2", "may number the GPUs, or count them"),
        ("node,gpus,img/s\nA100 box,1,100\nT4 box,4,90", "“A100” and “T4”"),
        ("gpus,img/s\n1,10\n2,8\n1,10\n2,19", "nothing says which go together"),
        ("model,gpus,img/s\na,1,about 100\na,2,190\na,4,300", "line 2, “about 100” is not one positive number"),
        ("gpus,ideal img/s\n1,100\n4,400", "No column looks like measured training: “ideal img/s”"),
        ("gpus,img/s per node\n8,100\n16,90", "no column counts the nodes"),
        ("gpus,pp,micro batch,s/it\n1,1,4,1\n4,4,4,1", "several micro-batches"),
        ("DataLoader workers\nworkers,img/s\n1,100\n4,220", "counts a DataLoader's workers"),
    ],
)
def test_what_is_no_scaling_is_refused_with_the_reason(explain, table, reason):
    with pytest.raises(scalelab.BadInput, match=reason):
        explain(table)


def test_a_column_can_be_chosen(explain):
    table = "gpus,img/s,ideal img/s,epoch time\n1,100,100,60\n4,390,400,50"
    for column, speedup in {"img/s": 3.9, "IDEAL": 4, "epoch": 1.2}.items():
        assert explain(table, column=column)["files"][0]["facts"]["speedup"] == pytest.approx(speedup)
    with pytest.raises(scalelab.BadInput, match="must name one of the timings of line 1: “img/s”, “ideal img/s”"):
        explain(table, column="loss")


def test_an_epoch_under_weak_scaling_has_two_readings_and_far_over_linear_is_doubted(explain):
    [series] = explain("Weak scaling\ngpus,epoch time\n1,90\n4,100")["files"][0]["facts"]["series"]
    assert [each["speedups"][-1] for each in series["readings"]] == [0.9, 3.6]
    assert set(found(explain("gpus,img/s\n1,10\n2,90"))) == {"faster-than-linear"}


def test_processes_may_each_train_a_model_of_their_own(explain):
    [series] = explain("processes,epoch time\n1,60\n10,90")["files"][0]["facts"]["series"]
    assert [each["speedups"][-1] for each in series["readings"]] == pytest.approx([2 / 3, 20 / 3])


def test_a_caption_in_prose_is_quoted_and_not_read(explain):
    answer = explain("I doubt that these rates are per GPU.\n\ngpus,img/s\n1,100\n4,300")
    assert answer["files"][0]["facts"]["speedup"] == 3
    assert [quote["line"] for quote in found(answer)["rows-left-out"]["quotes"]] == [1]


def test_a_table_on_its_side_quotes_real_lines(explain):
    table = "|img/s|1 GPU|2 GPUs|\n|-|-|-|\n|ResNet|100|190|\n|VGG|50|60|"
    quotes = [quote for finding in explain(table)["findings"] for quote in finding["quotes"]]
    assert all(quote["text"] in table.split("\n")[quote["line"] - 1] for quote in quotes) and len(quotes) > 3


def test_a_flat_rate_may_be_for_each_gpu_and_a_plateau_is_named(explain):
    assert "for one GPU each, 4 workers are 3.6× faster" in explain("gpus,img/s\n1,100\n4,90")["findings"][0]["message"]
    answer = explain("nodes,gpus per node,img/s\n1,1,10\n1,2,19\n1,4,19\n2,4,37")
    assert "no gain from 2 to 4 workers on one node" in found(answer)["plateau"]["message"]

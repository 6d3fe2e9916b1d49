import pytest
from matplotlib import font_manager

from jepa_readability.report import drawing, fonts


@pytest.fixture
def only_matplotlib_s_fonts(monkeypatch):
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    fonts._family.cache_clear()
    yield
    fonts._family.cache_clear()


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.usefixtures("only_matplotlib_s_fonts")
def test_no_label_is_drawn_as_boxes(tmp_path):
    figure, (ax,) = drawing.panels(1)
    ax.set(xlabel="вес 結 𝒜")  # The usual font has the first, none the second, and STIX the third.
    ax.set_yticks([0], ["結"])
    ax.invert_yaxis()
    drawing.save(figure, tmp_path / "x.png")
    assert ax.get_xlabel() == "вес [U+7D50] 𝒜" and len(ax.xaxis.label.get_fontfamily()) == 2
    assert ax.get_yticklabels()[0].get_text() == "[U+7D50]"
